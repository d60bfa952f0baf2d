"""What keeps a shown view up to date: the pump thread, and Jupyter's display ids."""
