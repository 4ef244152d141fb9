# find_package(zcoll) gives the targets zcoll::zcoll, which is the shared library, and zcoll::static.
if(TARGET zcoll::zcoll)
  return()
endif()
get_filename_component(_zcoll_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_zcoll_prefix "${_zcoll_here}/../../.." ABSOLUTE)

add_library(zcoll::zcoll SHARED IMPORTED)
set_target_properties(zcoll::zcoll PROPERTIES
  IMPORTED_LOCATION "${_zcoll_prefix}/lib/libzcoll.so.0"
  IMPORTED_SONAME libzcoll.so.0
  INTERFACE_INCLUDE_DIRECTORIES "${_zcoll_prefix}/include")

add_library(zcoll::static STATIC IMPORTED)
set_target_properties(zcoll::static PROPERTIES
  IMPORTED_LOCATION "${_zcoll_prefix}/lib/libzcoll.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_zcoll_prefix}/include"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m;rt;util")

unset(_zcoll_here)
unset(_zcoll_prefix)
