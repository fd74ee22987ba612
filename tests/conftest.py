import jax
import pytest


@pytest.fixture
def compilations():
    """A list that gains an entry for each program that is lowered."""
    events = []

    def record_event(event, *args, **kwargs):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(kwargs)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
