def pytest_addoption(parser):
    # The plugin only claims --vllmbench-*; delete this if your project has its own --preset.
    parser.addoption(
        "--preset",
        action="append",
        dest="vllmbench_preset",
        metavar="NAME",
        help="short for --vllmbench-preset",
    )
