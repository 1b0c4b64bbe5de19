from unecho.cli.app import main

main()
