# A training step does not wait for the upload of its batch.
set(source backends/cuda/training_session.cpp)
set(correct "stream_.wait_stream(producer);")
set(faulty "")
set(test_filter Engine/Gpu.TrainingStepsMatchTheCpu/2)
