// Decodes the pages of a TIFF with libtiff, keeping the stored sample values.
#pragma once

#include <tiffio.h>

#include <memory>

#include "formats/array.h"
#include "platform/files.h"

namespace nnunet {

struct TiffPage {
  Index height, width, samples_per_pixel, bits_per_sample, sample_format;

  bool operator==(const TiffPage&) const = default;

  // The type of the decoded samples, which is the narrowest that holds `bits_per_sample`.
  ElementType get_element_type() const;
};

class TiffDecoder {
 public:
  // Reads only the parts of `file` that are requested.
  explicit TiffDecoder(const fs::path& file);
  // `bytes` is a whole file, and must outlive the decoder.
  explicit TiffDecoder(const Bytes& bytes);
  TiffDecoder(const TiffDecoder&) = delete;
  TiffDecoder& operator=(const TiffDecoder&) = delete;

  // Makes each page current and calls visit(page), skipping thumbnails and transparency masks.
  template <class Visit>
  void for_each_page(Visit visit) {
    check_valid(TIFFSetDirectory(tiff_.get(), 0) != 0);
    while (true) {
      if ((get_tag<std::uint32_t>(TIFFTAG_SUBFILETYPE) & (FILETYPE_REDUCEDIMAGE | FILETYPE_MASK)) == 0) {
        visit(TiffPage{get_tag<std::uint32_t>(TIFFTAG_IMAGELENGTH),
                       get_tag<std::uint32_t>(TIFFTAG_IMAGEWIDTH), get_tag(TIFFTAG_SAMPLESPERPIXEL),
                       get_tag(TIFFTAG_BITSPERSAMPLE), get_tag(TIFFTAG_SAMPLEFORMAT)});
      }
      if (TIFFLastDirectory(tiff_.get()) != 0) return;
      check_valid(TIFFReadDirectory(tiff_.get()) != 0);
    }
  }

  // The remaining functions refer to the current page.
  template <class T = std::uint16_t>
  T get_tag(std::uint32_t tag) const {
    T value{};
    TIFFGetFieldDefaulted(tiff_.get(), tag, &value);
    return value;
  }

  std::string get_description() const;
  bool has_alpha() const;
  bool is_tiled() const { return TIFFIsTiled(tiff_.get()) != 0; }
  bool is_byte_swapped() const { return TIFFIsByteSwapped(tiff_.get()) != 0; }
  std::uint64_t get_data_offset() const { return TIFFGetStrileOffset(tiff_.get(), 0); }

  // Writes interleaved samples of page.get_element_type() to `output`. Needs the constructor from bytes.
  void read_page(const TiffPage& page, char* output);

 private:
  struct MemoryFile {
    std::string_view bytes;
    std::uint64_t offset = 0;
  };

  std::unique_ptr<TIFFOpenOptions, decltype(&TIFFOpenOptionsFree)> make_open_options();
  bool has_ignored_predictor() const;
  void check_valid(bool is_valid) const;
  void check_deflate_checksum(std::uint32_t block_index, Index block_bytes) const;

  bool is_damaged_ = false;
  MemoryFile memory_file_;
  std::unique_ptr<TIFF, decltype(&TIFFClose)> tiff_{nullptr, TIFFClose};
};

}  // namespace nnunet
