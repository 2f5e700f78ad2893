from functools import partialmethod

import pytest


def test_a_summary_displays_itself_in_a_notebook(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    # The client's heartbeat thread can miss its stop on a busy machine, and then never ends.
    client = pytest.importorskip("jupyter_client").AsyncKernelClient
    monkeypatch.setattr(client, "start_channels", partialmethod(client.start_channels, hb=False))
    code = (
        "import torch, vmapinfo\nvmapinfo.summarize(torch.nn.Linear(300, 5), input_size=(2, 300))"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    shown = notebook.cells[0].outputs[-1]["data"]
    assert 'class="vmapinfo"' in shown["text/html"]
    assert all("1,505" in shown[kind] for kind in ("text/html", "text/plain"))
