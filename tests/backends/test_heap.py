"""Memory that a cache has left goes back to the system, unless training is about to use it."""

import platform

import psutil
import pytest

from keras_llm.backends import heap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def megabytes_given_back():
    """Of 120, in holes between blocks that are still in use."""
    blocks = [b"x" * (2**16 + index) for index in range(2048)][::16]
    before = psutil.Process().memory_info().rss
    heap.trim()
    assert len(blocks) == 128
    return (before - psutil.Process().memory_info().rss) / 2**20


def test_holes_are_given_back_except_between_training_steps():
    with heap.managed(lean=False):
        assert megabytes_given_back() < 60
    assert megabytes_given_back() > 60
