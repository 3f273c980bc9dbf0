from lit_align._cli import main

if __name__ == "__main__":
    main()
