from benchmarks.breadth.table import main

main()
