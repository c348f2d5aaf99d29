// The Match operator as a TensorRT plugin. It uses only TensorRT's headers, so the library loads without TensorRT.
//
// Engines store the plugin's name, version and namespace, and its fields' names, types and order. Do not change them.
#include <NvInferRuntime.h>

#include <cstring>
#include <new>
#include <string>

#include "dde_mrf.h"

namespace {

using namespace nvinfer1;

constexpr int kInputCount = 3, kOutputCount = 2;  // left, right, penalties; disparity, cues

// The ONNX node's attributes. `directions` defaults to 4, because graphs of format 1 do not have it.
struct MatchAttributes {
  int32_t labels = 0, directions = 4, iterations = 0;
  float rho = 1;
  std::string method;

  DdeMatchParameters get_parameters(const Dims& feature_dims) const {
    return {int(feature_dims.d[1]),
            int(feature_dims.d[2]),
            int(feature_dims.d[3]),
            labels,
            directions,
            iterations,
            method == "trwp",
            rho == 0.5f};
  }

  bool is_supported() const {
    return (method == "trwp" || method == "isgmr") && (rho == 1 || rho == 0.5f) &&
           dde_get_match_workspace_size(get_parameters({4, {1, 1, 1, 1}}));
  }
};

// Exposes attributes as plugin fields. The fields point into the MatchAttributes, which must outlive them.
struct FieldList {
  PluginField fields[5];
  PluginFieldCollection collection;

  PluginFieldCollection* describe(const MatchAttributes& attributes) {
    fields[0] = {"labels", &attributes.labels, PluginFieldType::kINT32, 1};
    fields[1] = {"directions", &attributes.directions, PluginFieldType::kINT32, 1};
    fields[2] = {"iterations", &attributes.iterations, PluginFieldType::kINT32, 1};
    fields[3] = {"rho", &attributes.rho, PluginFieldType::kFLOAT32, 1};
    fields[4] = {"method", attributes.method.c_str(), PluginFieldType::kCHAR, int32_t(attributes.method.size())};
    collection = {5, fields};
    return &collection;
  }
};

template <typename Interface>
struct PluginIdentity : Interface {
  const char* getPluginName() const noexcept override { return "Match"; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return "dde"; }
};

class MatchPlugin : public IPluginV3,
                    public PluginIdentity<IPluginV3OneCore>,
                    public IPluginV3OneBuild,
                    public IPluginV3OneRuntime {
 public:
  explicit MatchPlugin(const MatchAttributes& attributes) : attributes_(attributes) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override { return new (std::nothrow) MatchPlugin(attributes_); }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return fields_.describe(attributes_); }
  int32_t getNbOutputs() const noexcept override { return kOutputCount; }

  int32_t getOutputDataTypes(DataType* types, int32_t, const DataType*, int32_t) const noexcept override {
    types[0] = types[1] = DataType::kFLOAT;
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t, IExprBuilder& builder) noexcept override {
    if (count != kInputCount || inputs[0].nbDims != 4) return -1;
    outputs[0] = outputs[1] = inputs[0];
    outputs[0].d[1] = builder.constant(1);
    outputs[1].d[1] = builder.constant(DDE_CUE_COUNT);
    return 0;
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    return tensors[position].desc.type == DataType::kFLOAT && tensors[position].desc.format == TensorFormat::kLINEAR;
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    return 0;
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return dde_get_match_workspace_size(attributes_.get_parameters(inputs[0].max));
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t, const PluginTensorDesc*, int32_t) noexcept override {
    return has_valid_shapes(inputs) ? 0 : -1;
  }

  int32_t enqueue(const PluginTensorDesc* input_descriptions, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    if (!has_valid_shapes(input_descriptions)) return -1;
    const auto get_input = [&](int index) { return static_cast<const float*>(inputs[index]); };
    return dde_match(get_input(0), get_input(1), get_input(2), static_cast<float*>(outputs[0]),
                     static_cast<float*>(outputs[1]), workspace, attributes_.get_parameters(input_descriptions[0].dims),
                     stream);
  }

 private:
  // The kernels do not check bounds, so every input's shape is validated before they run.
  bool has_valid_shapes(const PluginTensorDesc* inputs) const {
    const int64_t* left_dims = inputs[0].dims.d;
    for (int index = 0; index < kInputCount; ++index) {
      const int64_t expected_dims[] = {1, index < 2 ? left_dims[1] : 3 * attributes_.directions / 2, left_dims[2],
                                       left_dims[3]};
      if (inputs[index].dims.nbDims != 4 || std::memcmp(inputs[index].dims.d, expected_dims, sizeof expected_dims))
        return false;
    }
    return true;
  }

  MatchAttributes attributes_;
  FieldList fields_;
};

class MatchPluginCreator : public PluginIdentity<IPluginCreatorV3One> {
 public:
  const PluginFieldCollection* getFieldNames() noexcept override { return fields_.describe(default_attributes_); }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* collection, TensorRTPhase) noexcept override {
    MatchAttributes attributes;
    for (int32_t index = 0; index < collection->nbFields; ++index) {
      const PluginField& field = collection->fields[index];
      const auto is_field = [&](const char* name, PluginFieldType type) {
        return !std::strcmp(field.name, name) && field.type == type && field.data && field.length > 0;
      };
      const auto* bytes = static_cast<const char*>(field.data);  // may be unaligned
      if (is_field("labels", PluginFieldType::kINT32)) std::memcpy(&attributes.labels, bytes, 4);
      if (is_field("directions", PluginFieldType::kINT32)) std::memcpy(&attributes.directions, bytes, 4);
      if (is_field("iterations", PluginFieldType::kINT32)) std::memcpy(&attributes.iterations, bytes, 4);
      if (is_field("rho", PluginFieldType::kFLOAT32)) std::memcpy(&attributes.rho, bytes, 4);
      if (is_field("method", PluginFieldType::kCHAR)) attributes.method.assign(bytes, strnlen(bytes, field.length));
    }
    return attributes.is_supported() ? new (std::nothrow) MatchPlugin(attributes) : nullptr;
  }

 private:
  MatchAttributes default_attributes_;
  FieldList fields_;
};

}  // namespace

// The two entry points that IPluginRegistry::loadLibrary looks up.
extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static MatchPluginCreator creator;
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&creator};
  count = 1;
  return creators;
}
