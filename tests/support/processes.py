"""Reads the metrics of a sandbox's programs, and suspends and resumes them."""

import signal

from prometheus_client.parser import text_string_to_metric_families


def metrics(run):
    """Return the text that an `everynode run` process serves at `/metrics`."""
    run.check()
    return run.http("/metrics")[1]


def metric(run, name, /, **labels):
    """Return the sum of the process's samples that have this name and at least these labels."""
    return sum_of_samples(metrics(run), name, **labels)


def sum_of_samples(text, name, /, **labels):
    """Return the sum of the samples in this text that have this name and at least these labels."""
    # The parser is slow and callers poll, so it gets only the lines that can match.
    lines = "\n".join(line for line in text.splitlines() if line.startswith(name))
    return sum(
        sample.value
        for family in text_string_to_metric_families(lines)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def freeze(process):
    """Suspend a program, as if its machine had stalled."""
    process.send_signal(signal.SIGSTOP)


def thaw(process):
    """Resume a program that `freeze` suspended."""
    process.send_signal(signal.SIGCONT)
