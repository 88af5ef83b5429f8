"""Makes a part of every process of a server hang."""

import os

_SITE = """
import sys, time

def trap(frame, event, _):
    if event == "call" and frame.f_code.co_name == "inputs" and "vision" in frame.f_code.co_filename:
        time.sleep(600)

def watch(event, arguments):
    if event == "import" and arguments[0] == "ovserve.engine.image_encoder":
        import threading
        threading.settrace(trap)

sys.addaudithook(watch)
"""


def with_endless_images(folder):
    """An environment."""
    (folder / "sitecustomize.py").write_text(_SITE)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
