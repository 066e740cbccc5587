"""The network: loading it, running it fast, and counting what that costs."""
