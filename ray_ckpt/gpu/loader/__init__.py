"""The loader process, which fills GPU memory for a restore or a wake. Start reading at main.py."""
