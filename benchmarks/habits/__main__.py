from benchmarks.habits.methods import main

main()
