"""What `hookcore.hosts` does to a host's objects, and undoes."""

from collections import defaultdict, deque
from types import SimpleNamespace

import pytest

from hookcore import UnsupportedError
from hookcore.hosts import require_names, restoring_attributes, wrapped


def test_one_error_lists_all_the_names_that_a_host_lacks():
    host = SimpleNamespace(loop=SimpleNamespace(_run=None))
    require_names(host, ["loop._run"], "Host 9", "1 to 2")
    with pytest.raises(
        UnsupportedError, match=r"needs loop\._gone, _other, which Host 9 .* 1 to 2"
    ):
        require_names(host, ["loop._gone", "loop._run", "_other"], "Host 9", "1 to 2")


def test_a_wrapped_method_is_the_classs_own_again_after_an_error():
    class Host:
        def step(self, number):
            return number + 1

    host = Host()
    with pytest.raises(KeyError), wrapped(host, "step", lambda step, it: 10 * step(it)):
        assert (host.step(1), Host().step(1)) == (20, 2)
        raise KeyError
    assert vars(host) == {}


def test_counters_and_lists_of_metrics_come_back_in_the_same_objects():
    metrics = {"train": defaultdict(list, loss=[1.0]), "eval": defaultdict(list)}
    host = SimpleNamespace(tokens=3, metrics=metrics, texts=deque("a", 2))
    losses = metrics["train"]["loss"]
    with restoring_attributes(host):
        host.tokens += 4
        losses.append(2.0)
        metrics["eval"]["loss"].append(3.0)
        host.texts.extend("bc")
    assert (host.tokens, list(host.texts)) == (3, ["a"])
    assert host.metrics == {"train": {"loss": [1.0]}, "eval": {}}
    assert host.metrics["train"]["loss"] is losses
