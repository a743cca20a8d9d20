from tftrt_ext_cli.main import main

main()
