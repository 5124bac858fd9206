import pytest


@pytest.fixture
def calls(monkeypatch, device):
    """Each launch, copy and wait that the driver is asked for, with its arguments."""
    import pyopencl as cl  # only now, since it reads its settings on import

    made = []

    def noting(name, function):
        def noted(*given, **named):
            made.append((name, given))
            return function(*given, **named)

        return noted

    watched = {
        "launch": "enqueue_nd_range_kernel",
        "copy": "enqueue_copy",
        "wait": "wait_for_events",
    }
    for name, attribute in watched.items():
        monkeypatch.setattr(cl, attribute, noting(name, getattr(cl, attribute)))
    return made
