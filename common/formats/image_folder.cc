#include "common/formats/image_folder.h"

#include <zip.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "absl/strings/ascii.h"
#include "common/errors.h"
#include "common/io/digest.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// The limit also ends a cycle of symbolic links.
constexpr int kMaxDepth = 16;

struct Listing {
  Path bounds;
  std::function<bool()> is_wanted;
  std::set<Path> images = {};
  std::set<Path> strays = {};
  std::set<Path> hidden = {};
  std::set<std::string> faults = {};
};

std::string ExtensionOf(const Path& file) {
  return absl::AsciiStrToLower(file.extension().string());
}

bool IsImage(const Path& file) {
  const std::string extension = ExtensionOf(file);
  return extension == ".jpg" || extension == ".jpeg" || extension == ".png" || extension == ".webp";
}

bool IsMacMetadata(std::string_view name) {
  return name == "__MACOSX" || name == ".DS_Store" || name.starts_with("._");
}

absl::Status List(const Path& root, const Path& below, int depth, Listing& listing) {
  if (depth > kMaxDepth)
    return BadInput((root / below).string(), " is nested more than ", kMaxDepth, " deep");
  const size_t before = listing.images.size();
  for (const fs::directory_entry& entry : fs::directory_iterator(root / below)) {
    if (!listing.is_wanted()) return absl::CancelledError();
    const std::string name = entry.path().filename();
    if (IsMacMetadata(name)) continue;
    if (name.starts_with('.')) {
      listing.hidden.insert(below / name);
      continue;
    }
    if (!listing.bounds.empty() && entry.is_symlink())
      RETURN_IF_ERROR(ResolveWithin(listing.bounds, entry.path()).status());
    if (entry.is_directory()) {
      RETURN_IF_ERROR(List(root, below / name, depth + 1, listing));
    } else if (depth > 0 && IsImage(name)) {
      if (const auto file = File::OpenToRead(entry.path()); !file.ok())
        listing.faults.emplace(file.status().message());
      listing.images.insert(below / name);
    } else {
      listing.strays.insert(below / name);
    }
  }
  if (depth == 1 && listing.images.size() == before) {
    listing.faults.insert(absl::StrCat("the class ", (root / below).string(),
                                       " has no JPEG, PNG or WebP file; remove the folder"));
  }
  return absl::OkStatus();
}

// Counts files by their extension, so that a stray README does not hide a thousand TIFF files.
std::string CountByExtension(const std::set<Path>& files) {
  std::map<std::string, int64_t> counts;
  for (const Path& file : files) ++counts[ExtensionOf(file)];
  std::vector<std::pair<std::string, int64_t>> ranked(counts.begin(), counts.end());
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& kind) { return kind.second; });
  std::vector<std::string> kinds;
  for (const auto& [extension, count] : ranked)
    kinds.push_back(absl::StrCat(count, " ", extension.empty() ? "with no extension" : extension));
  return BoundedList(kinds);
}

void WarnOfLeftOut(const Path& folder, const Listing& listing, std::vector<std::string>& warnings) {
  if (!listing.strays.empty()) {
    warnings.push_back(ValidUtf8(absl::StrCat(
        folder.string(), ": left out ", Counted(std::ssize(listing.strays), "file"), " (",
        CountByExtension(listing.strays), "), such as ", listing.strays.begin()->string(),
        "; only .jpg, .jpeg, .png and .webp files in a class's folder are used")));
  }
  if (!listing.hidden.empty()) {
    warnings.push_back(
        ValidUtf8(absl::StrCat(folder.string(), ": left out what is hidden: ",
                               BoundedList({listing.hidden.begin(), listing.hidden.end()}))));
  }
}

absl::Status Write(const Path& root, Listing& listing, const Path& target) {
  constexpr uint16_t kFirstDate = 1 << 5 | 1;
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive(
      zip_open(target.c_str(), ZIP_CREATE | ZIP_EXCL, nullptr), zip_discard);
  const auto failure = [&] {
    return absl::InternalError(
        absl::StrCat("cannot pack the images into ", target.string(), ": ",
                     archive ? zip_strerror(archive.get()) : "it cannot be made"));
  };
  if (!archive) return failure();
  const auto cancels = [](zip_t*, void* state) {
    return static_cast<Listing*>(state)->is_wanted() ? 0 : 1;
  };
  zip_register_cancel_callback_with_state(archive.get(), cancels, nullptr, &listing);
  for (const Path& image : listing.images) {
    if (!listing.is_wanted()) return absl::CancelledError();
    zip_source_t* source =
        zip_source_file(archive.get(), (root / image).c_str(), 0, ZIP_LENGTH_TO_END);
    const zip_int64_t index =
        source == nullptr ? -1 : zip_file_add(archive.get(), ("images" / image).c_str(), source, 0);
    if (index < 0) {
      zip_source_free(source);
      return failure();
    }
    zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0);
    zip_file_set_dostime(archive.get(), index, 0, kFirstDate, 0);
    zip_file_set_external_attributes(archive.get(), index, 0, ZIP_OPSYS_DOS, 0);
  }
  if (zip_close(archive.get()) != 0) return failure();
  std::ignore = archive.release();
  return absl::OkStatus();
}

absl::Status ListAndCheck(const Path& folder, Listing& listing,
                          std::vector<std::string>& warnings) {
  try {
    RETURN_IF_ERROR(List(folder, "", 0, listing));
  } catch (const fs::filesystem_error& error) {
    return BadInput("cannot read the folder ", error.path1().string(), ": ",
                    error.code().message());
  }
  RETURN_IF_ERROR(ErrorsOf({listing.faults.begin(), listing.faults.end()}));
  if (listing.images.empty()) {
    return BadInput(folder.string(),
                    " has no folder of images; put them in a folder for each class, or all in one");
  }
  WarnOfLeftOut(folder, listing, warnings);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<File> PackImages(const Path& folder, const Path& bounds,
                                const std::function<bool()>& is_wanted,
                                std::vector<std::string>& warnings, const Path& scratch) {
  Listing listing = {bounds, is_wanted};
  RETURN_IF_ERROR(ListAndCheck(folder, listing, warnings));
  std::error_code error;
  const Path home = scratch.empty() ? fs::temp_directory_path(error) : scratch;
  if (error) return BadInput("cannot use the folder that TMPDIR names: ", error.message());
  const Path target = home / ("lockstep-images-" + RandomHex());
  const absl::Status written = Write(folder, listing, target);
  if (absl::IsInternal(written) && scratch.empty())
    return absl::InternalError(absl::StrCat(written.message(), "; TMPDIR chooses the place"));
  RETURN_IF_ERROR(written);
  absl::StatusOr<File> pack = File::OpenToRead(target);
  Remove(target);
  return pack;
}

absl::StatusOr<std::string> StampOfImages(const Path& folder, const Path& bounds,
                                          const std::function<bool()>& is_wanted,
                                          std::vector<std::string>& warnings) {
  Listing listing = {bounds, is_wanted};
  RETURN_IF_ERROR(ListAndCheck(folder, listing, warnings));
  Digester digester;
  for (const Path& image : listing.images) {
    ASSIGN_OR_RETURN(const std::string stamp, ChangeStamp(folder / image));
    digester.Add(absl::StrCat(image.string(), "//", stamp, "//"));
  }
  return digester.Finish();
}

}  // namespace lockstep
