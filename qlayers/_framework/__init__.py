"""All that qlayers asks of a framework: tensors, ops, modes and host copies."""
