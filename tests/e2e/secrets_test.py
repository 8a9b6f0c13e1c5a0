"""A secret in a job's texts reaches no receiver and no run's folder."""

import json


def test_a_traceback_inside_a_message_keeps_no_secret(box, folder, webhook):
    source = "fetch('https://host/a?sig=s3cret-one', 's3cret-two', token='s3cret')\n"
    (box.path / "w.py").write_text(source)
    box.run(
        f"""
        import runpy, traceback
        w = summaryd.SummaryWriter("run")
        def fetch(url, *rest, token): raise OSError("403 for " + url)
        try:
            runpy.run_path({str(box.path / "w.py")!r}, {{"fetch": fetch}})
        except OSError:
            raise RuntimeError("".join(traceback.format_exc().splitlines(True)[-5:])) from None
        """,
        expect=1,
    )
    (post,) = webhook.posts
    assert "fetch('https://host/a?sig=***', '***', token='***')" in post["exit"]["message"]
    assert "s3cret" not in json.dumps(post)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files and not any(b"s3cret" in path.read_bytes() for path in files)


def test_an_alert_keeps_no_secret_argument(box, folder, webhook):
    code = "summaryd.SummaryWriter('run').alert('refused ' + sys.argv[2])"
    box.run(code, launcher=["sh", "-c", '"$@" --api-key s3cret', "-"])
    (post,) = webhook.posts
    assert "refused ***" in post["message"] and "s3cret" not in json.dumps(post)
