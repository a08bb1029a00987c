"""Ask-and-tell optimisers on tensors. They know nothing of control."""
