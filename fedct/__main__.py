from fedct.cli.main import main

main(prog_name="fedct")
