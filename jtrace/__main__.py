from jtrace.cli import main

main()
