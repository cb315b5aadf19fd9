"""What differs between waiting in a thread and waiting on an event loop."""

import asyncio


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
