"""What a watch needs of PyTorch. These modules import it."""
