from seqmill.cli.main import main

main()
