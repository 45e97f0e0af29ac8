"""What runs in SGLang's own processes. Importing any of it does not import SGLang."""
