"""What may be spent: FLOPs, memory and time. There are no tensors here."""
