from ray_ckpt.cli.main import main

main()
