#include "worker/engine/files/zip.h"

#include <zip.h>

#include <algorithm>
#include <cerrno>

#include "common/status.h"

namespace lockstep {

namespace {

// Lets libzip read from a Readable; see zip_source_function(3).
struct ZipSource {
  static zip_int64_t Serve(void* state, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    auto* const source = static_cast<ZipSource*>(state);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_READ:
        return source->Read(data, static_cast<int64_t>(size));
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target = zip_source_seek_compute_offset(source->position, source->bytes,
                                                                  data, size, &source->error);
        if (target >= 0) source->position = target;
        return target < 0 ? -1 : 0;
      }
      case ZIP_SOURCE_TELL:
        return source->position;
      case ZIP_SOURCE_STAT:
        static_cast<zip_stat_t*>(data)->size = source->bytes;
        static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&source->error, data, size);
      case ZIP_SOURCE_FREE:
        delete source;
        return 0;
      default:  // Opening and closing.
        source->position = 0;
        return 0;
    }
  }

  zip_int64_t Read(void* data, int64_t size) {
    size = std::min(size, bytes - position);
    if (!file->ReadAt(position, size, data).ok()) {
      zip_error_set(&error, ZIP_ER_READ, EIO);
      return -1;
    }
    position += size;
    return size;
  }

  std::shared_ptr<const Readable> file;
  int64_t bytes;
  int64_t position = 0;
  zip_error_t error = {};
};

}  // namespace

absl::StatusOr<Zip> Zip::Open(std::shared_ptr<const Readable> file, std::string_view writer) {
  Zip archive;
  archive.writer_ = writer;
  ASSIGN_OR_RETURN(archive.file_bytes_, file->Size());
  auto* reader = new ZipSource{std::move(file), archive.file_bytes_};
  archive.position_ = &reader->position;
  zip_source_t* source = zip_source_function_create(ZipSource::Serve, reader, nullptr);
  // libzip would take an empty file for an archive with no entries.
  zip_t* opened =
      archive.file_bytes_ == 0 ? nullptr : zip_open_from_source(source, ZIP_RDONLY, nullptr);
  if (opened == nullptr) {
    zip_source_free(source);
    return BadInput("it is truncated, or not a zip file; write it with ", writer);
  }
  archive.zip_.reset(opened, zip_discard);
  const char* first = zip_get_name(opened, 0, 0);
  const std::string_view name = first == nullptr ? "" : first;
  archive.top_ = name.substr(0, name.find('/') + 1);
  return archive;
}

std::vector<std::string> Zip::FullNames() const {
  std::vector<std::string> names;
  for (zip_int64_t index = 0; index < zip_get_num_entries(zip_.get(), 0); ++index) {
    if (const char* name = zip_get_name(zip_.get(), index, 0)) names.emplace_back(name);
  }
  return names;
}

std::vector<std::string> Zip::Names() const {
  std::vector<std::string> names;
  for (const std::string& name : FullNames()) {
    if (name.starts_with(top_)) names.push_back(name.substr(top_.size()));
  }
  return names;
}

std::vector<std::string> Zip::NamesOutsideTopFolder() const {
  std::vector<std::string> names = FullNames();
  std::erase_if(names, [&](const std::string& name) { return name.starts_with(top_); });
  return names;
}

bool Zip::Has(const std::string& name) const {
  return zip_name_locate(zip_.get(), (top_ + name).c_str(), 0) >= 0;
}

absl::StatusOr<int64_t> Zip::Size(const std::string& name) const {
  zip_stat_t entry;
  if (zip_stat(zip_.get(), (top_ + name).c_str(), 0, &entry) != 0)
    return BadInput("it lacks ", name);
  if (entry.comp_method != ZIP_CM_STORE) {
    return BadInput(name, " is compressed; give the file as ", writer_, " wrote it");
  }
  if (entry.size != entry.comp_size || entry.size > static_cast<uint64_t>(file_bytes_)) {
    return BadInput(name, " claims more bytes than the file has");
  }
  return static_cast<int64_t>(entry.size);
}

absl::Status Zip::ReadAt(const std::string& name, int64_t offset, int64_t size,
                         void* destination) const {
  if (size == 0) return absl::OkStatus();
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(
      zip_fopen(zip_.get(), (top_ + name).c_str(), 0), zip_fclose);
  if (!entry || zip_fseek(entry.get(), offset, SEEK_SET) != 0 ||
      zip_fread(entry.get(), destination, size) != size) {
    return BadInput(name, " is damaged");
  }
  return absl::OkStatus();
}

// libzip does not tell where an entry lies, but it reads no more than it is asked for.
absl::StatusOr<int64_t> Zip::OffsetOf(const std::string& name) const {
  char first = 0;
  RETURN_IF_ERROR(ReadAt(name, 0, 1, &first));
  return *position_ - 1;
}

absl::StatusOr<std::string> Zip::ReadAll(const std::string& name) const {
  ASSIGN_OR_RETURN(const int64_t size, Size(name));
  if (size > 1 << 30) return BadInput(name, " is larger than 1 GiB");
  std::string text(size, '\0');
  RETURN_IF_ERROR(ReadAt(name, 0, size, text.data()));
  return text;
}

absl::StatusOr<Json> Zip::ReadJson(const std::string& name) const {
  ASSIGN_OR_RETURN(const std::string text, ReadAll(name));
  return Within(name, ParseJsonObject(text));
}

}  // namespace lockstep
