from keras_llm.cli import main

main()
