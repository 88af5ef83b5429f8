"""A real `ovserve serve` process on a free loopback port."""

import re
import subprocess
import threading
from contextlib import contextmanager

import openai

from tests.support.hub import command


@contextmanager
def served(*arguments, **options):
    """Gives an OpenAI client that checks every reply against the SDK's types. Its `process` is the server."""
    line = command("serve", *arguments, "--rest-port", "0")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            log = ""
            while not (url := re.search(r"http://\S+", log)):
                log += (latest := process.stderr.readline())
                assert latest, log
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with openai.OpenAI(base_url=url[0], api_key="-", max_retries=0, _strict_response_validation=True) as client:
                client.process = process
                yield client
        finally:
            process.terminate()
