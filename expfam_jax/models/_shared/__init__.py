"""What the kernel models share: Gram matrices on the host, prediction and labels."""
