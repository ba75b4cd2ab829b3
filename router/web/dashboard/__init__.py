"""The dashboard: pages that the router renders, and a little JavaScript that acts through `/v1`."""
