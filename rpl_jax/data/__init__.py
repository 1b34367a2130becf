"""Tables of embeddings, audio clips, and the file formats that store or list them."""
