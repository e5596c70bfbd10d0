from benchmarks.gpu.races import main

main()
