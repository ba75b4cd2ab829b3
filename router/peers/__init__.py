"""Agent to agent (A2A). The SDK is slow to load, so the modules that use it are imported only when needed."""

import logging
import os

# By itself, the SDK makes a span for each poll, and logs the words and a traceback for whatever a peer gets wrong.
os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
logging.getLogger("a2a").setLevel(logging.CRITICAL)
