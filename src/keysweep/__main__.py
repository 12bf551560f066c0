from keysweep.cli.main import main

main()
