"""Looking inside subgraphs: what ran there, and flat graphs on which every analysis works."""
