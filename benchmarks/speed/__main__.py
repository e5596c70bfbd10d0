from benchmarks.speed.races import main

main()
