// Takes the place of probe.cu where the build already knows the answer.
extern "C" __attribute__((visibility("default"))) const char* paddle_infer_cuda_problem(int) { return CUDA_PROBLEM; }
