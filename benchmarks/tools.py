"""Each tool, run to its finished result. All return (params, MACs), with None for no figure."""

import logging

import torch


def _inputs(work):
    return (work.data,) if work.data is not None else ()


def ours(work, compute=False):
    from vmapinfo import summarize

    summary = summarize(work.model, *_inputs(work), input_size=work.size, compute=compute)
    str(summary)
    return summary.params, summary.macs


def torchinfo(work):
    from torchinfo import summary

    statistics = summary(work.twin, work.size, verbose=0)
    str(statistics)
    return statistics.total_params, statistics.total_mult_adds


def fvcore(work):
    from fvcore.nn import FlopCountAnalysis, parameter_count

    logging.getLogger("fvcore").setLevel(logging.ERROR)
    with torch.no_grad():
        return parameter_count(work.twin)[""], int(
            FlopCountAnalysis(work.twin, torch.rand(work.size)).total()
        )


def flop_counter(work):
    from torch.utils.flop_counter import FlopCounterMode

    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work.twin(torch.rand(work.size))
    return None, counter.get_total_flops() // 2


def fallback_reason(work):
    """Why our trace had to compute for real, or None."""
    from vmapinfo._isolate.sandbox import sandbox
    from vmapinfo._trace import trace
    from vmapinfo._trace.inputs import parse_inputs

    with sandbox():
        inputs = parse_inputs(_inputs(work), work.size, None, None, None)
        return trace(work.model, inputs).fallback_reason
