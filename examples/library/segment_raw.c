// Reads one channel of floats from standard input, and writes its 16-bit labels to standard output.
#include <nnunet/nnunet.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char** argv) {
  if (argc != 8) {
    fputs("usage: segment_raw MODEL WIDTH HEIGHT DEPTH X_MM Y_MM Z_MM\n", stderr);
    return 2;
  }
  nnunet_image image = {.dimensions = 3, .channels = 1};
  for (int axis = 0; axis < 3; ++axis) {
    image.size[axis] = strtoll(argv[2 + axis], NULL, 10);
    image.spacing[axis] = strtod(argv[5 + axis], NULL);
  }
  const int64_t voxel_count = nnunet_voxel_count(&image);
  const size_t buffer_length = voxel_count > 0 ? (size_t)voxel_count : 1;
  float* values = malloc(buffer_length * sizeof *values);
  uint16_t* labels = malloc(buffer_length * sizeof *labels);
  image.values = values;

  nnunet_model* model = NULL;
  const char* error_message = NULL;
  if (values == NULL || labels == NULL ||
      fread(values, sizeof *values, buffer_length, stdin) != buffer_length) {
    error_message = "cannot read the image";
  } else if (nnunet_load(argv[1], NULL, &model) != NNUNET_OK ||
             nnunet_predict(model, &image, labels, NULL, NULL, NULL) != NNUNET_OK) {
    error_message = nnunet_last_error();
  } else if (fwrite(labels, sizeof *labels, buffer_length, stdout) != buffer_length) {
    error_message = "cannot write the labels";
  }
  if (error_message != NULL) fprintf(stderr, "%s\n", error_message);
  nnunet_free(model);
  free(labels);
  free(values);
  return error_message != NULL;
}
