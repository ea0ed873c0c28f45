from paddle_infer.cli.app import main

main()
