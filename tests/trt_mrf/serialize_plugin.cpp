// Creates a plugin from `fields`, and returns the fields that its clone serializes. TensorRT's Python bindings cannot
// call getFieldsToSerialize on a C++ plugin.
#include <NvInferRuntime.h>

using namespace nvinfer1;

extern "C" const PluginFieldCollection* serialize_plugin(IPluginCreatorInterface* creator,
                                                         const PluginFieldCollection* fields) {
  IPluginV3* plugin = static_cast<IPluginCreatorV3One*>(creator)->createPlugin("", fields, TensorRTPhase::kBUILD);
  IPluginV3* copy = plugin->clone();
  delete plugin;
  auto* runtime = static_cast<IPluginV3OneRuntime*>(copy->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  return runtime->getFieldsToSerialize();
}
