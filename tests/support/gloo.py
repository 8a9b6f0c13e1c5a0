"""The end of a job on torch.distributed."""

# Defines leave_group(). With or without summaryd, a rank aborts if one of Gloo's workers frees a
# Python object while Python exits. They outlive destroy_process_group(), and may lag a barrier.
LEAVING = """
def leave_group():
    import pathlib, select, torch
    torch.distributed.barrier()
    tasks = pathlib.Path("/proc/self/task")
    workers = [x for x in tasks.iterdir() if "gloo_runloop" in name_of(x)]
    while any(") S " not in (x / "stat").read_text() for x in workers):
        select.select([], [], [], 0.001)  # time.sleep fails under faketime.
    torch.distributed.destroy_process_group()

def name_of(task):
    try:
        return (task / "comm").read_text()
    except OSError:  # The thread has ended.
        return ""
"""
