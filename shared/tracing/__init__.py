"""OpenTelemetry traces. Nothing of the SDK is loaded, and nothing is stored, unless they are turned on."""
