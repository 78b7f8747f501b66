"""The n-gram embedding, and its tables on the device or in host memory."""
