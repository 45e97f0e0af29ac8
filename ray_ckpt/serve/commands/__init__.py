"""The parts of the subcommands that need Ray. Start with apps.py.

They serve `ray-ckpt build`, `explain`, `prefetch` and `status`, whose flags and output are in
ray_ckpt/cli.
"""
