"""A real Alertmanager and a real mail server."""

import asyncio
import email
import email.policy
import json
import ssl
import subprocess
import urllib.request

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from support.sandbox import Child
from support.waiting import wait_for

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Alertmanager:
    """Passes what fires and resolves on to `webhook`."""

    def __init__(self, box, webhook):
        config = box.path / "alertmanager.yml"
        route = {"receiver": "hook", "group_wait": "1s", "group_interval": "1s"}
        receivers = [{"name": "hook", "webhook_configs": [{"url": webhook.url}]}]
        config.write_text(json.dumps({"route": route, "receivers": receivers}))
        self.url = f"http://{box.host}:9093"
        child = Child(
            box,
            [
                *("prometheus-alertmanager", f"--config.file={config}"),
                *(f"--storage.path={box.path / 'alertmanager'}", "--cluster.listen-address="),
                f"--web.listen-address={box.host}:9093",
            ],
        )
        wait_for(lambda: "Listening" in child.stderr, what=child.stderr)

    def alerts(self):
        with _OPENER.open(f"{self.url}/api/v2/alerts") as reply:
            return json.load(reply)


class MailServer:
    """Demands TLS, by STARTTLS or from the start, and the password hunter2."""

    def __init__(self, box, scheme="smtp", tls=True):
        self.mails = []
        self.refusals = []
        self.put_off = set()  # Recipients that get a 450.
        self.confirm_after = 0  # Seconds between taking a mail and saying so.
        self.url = f"{scheme}://{box.host}:2525"
        self.ca_file, key = box.path / "mail.pem", box.path / "mail.key"
        subprocess.run(
            [
                *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=mail"),
                *("-addext", f"subjectAltName=IP:{box.host}", "-keyout", key, "-out", self.ca_file),
            ],
            check=True,
            capture_output=True,
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.ca_file, key)
        starttls = {"tls_context": context, "require_starttls": True, "auth_required": True}
        implicit = {"ssl_context": context, "auth_require_tls": False}
        self._controller = Controller(
            self,
            hostname=box.host,
            port=2525,
            server_hostname="mail",
            ready_timeout=60,
            authenticator=lambda *args: AuthResult(
                success=args[-1].password == b"hunter2", handled=False
            ),
            **({} if not tls else starttls if scheme == "smtp" else implicit),
        )
        self._controller.start()

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.put_off:
            return "450 try again later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.refusals:
            return self.refusals.pop(0)
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        mail.recipients = envelope.rcpt_tos
        self.mails.append(mail)
        await asyncio.sleep(self.confirm_after)
        return "250 OK"

    def receiver(self, **changes):
        return {
            **{"type": "email", "url": self.url, "ca_file": str(self.ca_file)},
            **{"from": "alerts@example.org", "to": ["a@example.org", "b@example.org"]},
            **{"user": "alerts", "password": "hunter2", **changes},
        }

    def close(self):
        self._controller.stop()
