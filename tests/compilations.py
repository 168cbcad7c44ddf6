"""Count the programs that JAX compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compiled():
    """A list that gains the name of each program compiled inside the block."""
    names = []

    def listener(event, _, fun_name="", **__):
        names.extend([fun_name] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
