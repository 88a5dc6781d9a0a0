"""Reads the overlay's metrics, of a server or of the `LLM` class in this process."""

from collections import Counter

import requests
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

STEPS, ON_HOST = "steps_total", "host_sampled_requests_total"


def read(name, *labels, server=None, **matching):
    """Sum the series of `ascend_overlay_NAME` that are `matching`, by these labels' values."""
    text = requests.get(f"{server.url}/metrics", timeout=60).text if server else None
    sums = Counter()
    for family in text_string_to_metric_families(text or generate_latest().decode()):
        for sample in family.samples:
            is_wanted = matching.items() <= sample.labels.items()
            if sample.name == f"ascend_overlay_{name}" and is_wanted:
                sums[" ".join(sample.labels[label] for label in labels)] += sample.value
    return sums
