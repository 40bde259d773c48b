"""The one policy model, which flags, files and the API all produce."""
