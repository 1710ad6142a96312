"""`bf.launch`, in a real kernel."""

import os

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

import bluefog_lite as bf
from tests.support import jobs

DEFINITIONS = """
import os, time, torch, bluefog_lite as bf

class Net(torch.nn.Linear):
    pass

def main(mishap):
    print("hello from", os.getpid())
    if mishap == "hang":
        time.sleep(600)
    if mishap == "raise" and bf.rank() == 1:
        {}["a missing key"]
    return Net(1, 1), bf.allreduce(torch.tensor(2.0 * bf.rank())).item()
"""


@pytest.mark.timeout(300)
def test_results_tracebacks_and_interrupts(monkeypatch):
    monkeypatch.setenv("PATH", f"{jobs.BIN}:{os.environ['PATH']}")  # for the kernel's python
    kernel, client = start_new_kernel()

    def run(cell, interrupts=False):
        shown = []

        def on_output(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *content.get("traceback", ())])
            if interrupts and "text" in content and "".join(shown).count("hello") == 2:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(cell, output_hook=on_output, timeout=120)
        return reply["content"].get("ename"), "".join(shown)

    try:
        run(DEFINITIONS)
        error, text = run("bf.launch(main, 2, ['hang'])", interrupts=True)
        assert error == "KeyboardInterrupt" and "[1] hello" in text
        assert not psutil.Process(kernel.provisioner.pid).children(recursive=True)
        error, text = run("bf.launch(main, 2, ['raise'])")
        assert error == "KeyError" and "Raised on rank 1" in text
        assert '{}["a missing key"]' in text.partition("Raised on rank 1")[2]
        error, text = run("print([(type(x) is Net, y) for x, y in bf.launch(main, 2, [None])])")
        assert error is None and text.endswith("[(True, 1.0), (True, 1.0)]\n"), text
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_a_bad_flag_is_reported(capsys):
    with pytest.raises(bf.BluefogError, match="the code 2"):
        bf.launch(print, 2, flags=["--dashboard", "a port"])
    assert "must be a port" in capsys.readouterr().out
